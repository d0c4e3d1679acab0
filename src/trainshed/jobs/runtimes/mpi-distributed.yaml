# Open MPI. The launcher runs the job's mpirun command and is also its first node.
# On Kubernetes the other nodes run sshd; on the embedded node they only idle.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: mpi-distributed
  labels: {trainer.kubeflow.org/framework: mpi}
spec:
  mlPolicy:
    numNodes: 1
    mpi: {runLauncherAsNode: true, sshAuthMountPath: /home/mpiuser/.ssh}
  template:
    spec:
      successPolicy: {operator: All, targetReplicatedJobs: [launcher]}
      replicatedJobs:
        - name: launcher
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              template:
                spec:
                  securityContext: {runAsUser: 1000, fsGroup: 1000}
                  containers:
                    - {name: node, image: ghcr.io/kubeflow/trainer/deepspeed-runtime}
        - name: node
          template:
            spec:
              template:
                spec:
                  securityContext: {runAsUser: 1000, fsGroup: 1000}
                  containers:
                    - name: node
                      image: ghcr.io/kubeflow/trainer/deepspeed-runtime
                      command: [/usr/sbin/sshd, -De, -f, /home/mpiuser/.sshd_config]
                      readinessProbe: {tcpSocket: {port: 2222}, periodSeconds: 2}
