from glaucofed.cli import main

main()
