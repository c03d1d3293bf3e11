from fabricscope.cli import main

main()
