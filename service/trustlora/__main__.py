from trustlora.cli.main import main

main()
