from tensorsmith.cli import main

main()
