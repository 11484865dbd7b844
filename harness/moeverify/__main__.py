from moeverify.cli import main

main()
