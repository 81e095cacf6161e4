from cfa_ext.cli import main

main()
