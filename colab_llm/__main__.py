from colab_llm.cli.main import main

main()
