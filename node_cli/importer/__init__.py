"""`node-import`: SBML models and PEtab problems as ordinary experiment files. Nothing else knows them."""
