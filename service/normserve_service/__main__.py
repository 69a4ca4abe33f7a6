"""`python -m normserve_service` is the `normserve` command."""

from normserve_service.cli import main

if __name__ == "__main__":
    main()
