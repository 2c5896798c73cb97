from hvexport.cli import main

main()
