import sys

from tcpl_plugin.cli import main

if __name__ == "__main__":
    sys.exit(main())
