"""The host cache between the disk and the device."""
