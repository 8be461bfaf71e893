from megatrain_tiered.cli.main import main

main(prog_name="megatrain-tiered")
