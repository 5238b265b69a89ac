from rlkern.cli import main

main()
