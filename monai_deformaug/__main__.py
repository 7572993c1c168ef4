import sys

from monai_deformaug.apps.cli.main import main

sys.exit(main())
