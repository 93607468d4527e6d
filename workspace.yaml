load_from:
  - python_module:
      module_name: hpc_assets.defs.checkout
      location_name: hpc_assets
