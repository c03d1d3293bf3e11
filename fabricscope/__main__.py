from fabricscope.cli.main import main

main()
