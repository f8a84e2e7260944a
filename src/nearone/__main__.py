from nearone.cli import main

raise SystemExit(main())
