"""Runs a schedule on the device: streams, buffers and the step."""
