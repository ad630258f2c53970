import sys

from jfqi._cli import main

if __name__ == "__main__":
    sys.exit(main())
