from kvstore_client.cli.main import main

main(prog_name="kvstore-cli")
