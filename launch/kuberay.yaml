# A Ray cluster for KubeRay 1.6 or later. Build docker/cuda.Dockerfile, push it, and set `image` below.
#   kubectl apply -f launch/kuberay.yaml
#   export RAY_AUTH_TOKEN=$(kubectl get secret rlhf -o jsonpath='{.data.auth_token}' | base64 -d)
#   kubectl port-forward service/rlhf-head-svc 8265 &
#   rlhf submit RECIPE --address http://127.0.0.1:8265 output_dir=/runs/NAME cluster.pools.main.gpus=16
# The workers ask for RDMA. On a cluster without it, delete the three lines that are marked RDMA.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rlhf-runs
spec:
  accessModes: [ReadWriteMany]  # name a storageClassName if the default class cannot do this
  resources:
    requests: {storage: 500Gi}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rlhf
spec:
  rayVersion: "2.61.0"  # the image's; the operator refuses authOptions without it
  authOptions:
    mode: token  # the operator makes the secret `rlhf`, and gives it to every pod
  headGroupSpec:
    serviceType: ClusterIP  # the token travels unencrypted, so keep the dashboard inside
    rayStartParams: {num-cpus: "0", num-gpus: "0"}  # the head runs only the controller
    template:
      spec:
        automountServiceAccountToken: false
        securityContext: &user
          runAsNonRoot: true
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
        containers:
          - name: head
            # One image for all, since every node needs the same torch, transformers and peft.
            image: &image registry.example.com/rlhf:cuda
            env:
              - &models {name: HF_HOME, value: /runs/.huggingface}  # a model is downloaded once
            resources:
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts: &mounts
              - {name: runs, mountPath: /runs}
              - {name: shm, mountPath: /dev/shm}
        volumes: &volumes
          - name: runs
            persistentVolumeClaim: {claimName: rlhf-runs}
          # For Ray's object store and NCCL. With no sizeLimit it may grow to the pod's memory limit.
          - name: shm
            emptyDir: {medium: Memory}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: *image
              env:
                - *models
                - {name: NCCL_NET, value: IB}  # RDMA: NCCL fails where it would fall back to TCP
              # A user other than root also needs the container runtime to have LimitMEMLOCK=infinity.
              securityContext: {capabilities: {add: [IPC_LOCK]}}  # RDMA: it pins its buffers
              resources:
                limits:
                  cpu: "64"
                  memory: 512Gi
                  nvidia.com/gpu: 8
                  rdma/rdma_shared_device_a: 1  # RDMA: under the name that your device plugin gives it
              volumeMounts: *mounts
          volumes: *volumes
