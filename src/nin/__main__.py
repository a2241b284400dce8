from nin.cli import main

main()
