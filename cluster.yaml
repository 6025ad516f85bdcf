# An AWS cluster: a CPU head, and a worker with 8 A100s that exists only while a run needs it.
# Fill in the five values marked FILL IN, then `ray up cluster.yaml`. docs/cluster.md says how to make them.
cluster_name: vrec

provider:
  type: aws
  region: us-west-2  # FILL IN
  cache_stopped_nodes: false
  # Ray ignores `every_node`. It stands here so that both kinds of node can refer to it.
  every_node: &every_node
    ImageId: ami-00000000000000000  # FILL IN: Ubuntu with NVIDIA driver 580 or later, and Fabric Manager
    SecurityGroupIds: [sg-00000000000000000]  # FILL IN: allows its own members, and SSH from your address
    IamInstanceProfile: {Name: vrec-node}  # FILL IN: may start and end this cluster's instances
    BlockDeviceMappings:
      - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true}}

initialization_commands:
  # FILL IN: an EFS file system with Elastic throughput, in that security group. It holds the store and MLflow's data.
  - echo fs-00000000000000000.efs.us-west-2.amazonaws.com > ~/efs_address

auth: {ssh_user: ubuntu}
auth_mode: token

max_workers: 1
idle_timeout_minutes: 10
head_node_type: head
available_node_types:
  head:
    node_config: {<<: *every_node, InstanceType: r6i.2xlarge}
    resources: {CPU: 8}
    max_workers: 0
  gpu:
    node_config: {<<: *every_node, InstanceType: p4de.24xlarge}
    resources: {CPU: 96, GPU: 8}
    min_workers: 0
    max_workers: 1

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

setup_commands:
  - bash ~/vrec/experiments/clusters/node.sh packages nfs-common pipx
  - sudo mkdir -p /mnt/vrec && (mountpoint -q /mnt/vrec || sudo mount -t nfs4 -o nfsvers=4.1,hard "$(cat ~/efs_address):/" /mnt/vrec)
  - sudo chown ubuntu /mnt/vrec
  - test -x ~/vrec-env/bin/python3.14 || pipx run uv==0.14.0 venv --clear --seed --python 3.14 ~/vrec-env
  - bash ~/vrec/experiments/clusters/node.sh install /mnt/vrec
  - ~/vrec-env/bin/pip install --quiet 'boto3>=1.40,<2'
head_setup_commands: []

head_start_ray_commands:
  - bash ~/vrec/experiments/clusters/node.sh head  # ray start --head --autoscaling-config, and MLflow
worker_start_ray_commands:
  - bash ~/vrec/experiments/clusters/node.sh worker  # ray start
