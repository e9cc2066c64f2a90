from fedkg_cli.main import main

main()
