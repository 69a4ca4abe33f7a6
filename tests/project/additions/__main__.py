"""The `normserve` command, with the additions."""

from normserve_service.cli import main
from tests.project.additions import register_additions

if __name__ == "__main__":
    register_additions()
    main()
