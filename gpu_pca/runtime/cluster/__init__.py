"""Tasks on a `distributed` cluster. Only `clients` and `inventory` may be imported where there is none."""
