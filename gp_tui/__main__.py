from glitchprober.gp_tui.cli import main

main()
