from gp_tui.cli import main

main()
