from kvstored.main import main

main(prog_name="kvstored")
