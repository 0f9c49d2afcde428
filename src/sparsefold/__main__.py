from sparsefold.cli.main import main

main()
