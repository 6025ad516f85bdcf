# A cluster of your own machines. Each needs SSH, rsync, Python 3.14 and one folder that they all share.
# Fill in the values marked FILL IN, then, from the project's root: ray up experiments/clusters/on_premises.yaml
cluster_name: vrec

provider:
  type: local
  head_ip: 192.0.2.1  # FILL IN
  worker_ips: [192.0.2.2, 192.0.2.3]  # FILL IN; [] for one machine

auth:
  ssh_user: researcher  # FILL IN
  ssh_private_key: ~/.ssh/id_ed25519  # FILL IN; Ray copies it to the head, which logs in to the workers

setup_commands:
  - bash ~/vrec/experiments/clusters/node.sh install /shared/vrec  # FILL IN: the shared folder

auth_mode: token

# Only what the installation reads. Ray hashes every file of a mount, whatever the rsync filters exclude.
file_mounts:
  ~/vrec/.python-version: .python-version
  ~/vrec/README.md: README.md
  ~/vrec/constraints.txt: constraints.txt
  ~/vrec/pyproject.toml: pyproject.toml
  ~/vrec/experiments/clusters: experiments/clusters
  ~/vrec/experiments/datasets: experiments/datasets
  ~/vrec/experiments/recipes: experiments/recipes
  ~/vrec/experiments/studies: experiments/studies
  ~/vrec/platform: platform
  ~/vrec/vrec: vrec
rsync_exclude: [__pycache__]

head_start_ray_commands:
  - bash ~/vrec/experiments/clusters/node.sh head  # ray start --head --autoscaling-config, and MLflow
worker_start_ray_commands:
  - bash ~/vrec/experiments/clusters/node.sh worker  # ray start
