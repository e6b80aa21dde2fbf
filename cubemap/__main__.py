from cubemap.cli import main

main(prog_name="cubemap")
