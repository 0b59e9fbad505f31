from mir_graph.cli import main

main()
