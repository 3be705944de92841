from calib_jax.cli import main

raise SystemExit(main())
