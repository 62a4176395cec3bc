from voxmake.cli.app import main

main()
