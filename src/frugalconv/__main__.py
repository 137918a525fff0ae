from frugalconv.cli import main

main()
