# A template: gke.sh substitutes a JSON value for each variable.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: $name
  annotations:
    # A slice is a node pool, which its Job must use exclusively.
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  failurePolicy:
    maxRestarts: $restarts
    rules:
      - name: nonRetryableExitCode
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: slice
      replicas: $slices
      template:
        spec:
          completionMode: Indexed
          parallelism: $hosts
          completions: $hosts
          # One host cannot rejoin alone, so any failure restarts them all.
          backoffLimit: 0
          podFailurePolicy:
            rules:
              # First, so that an evicted pod means a restart whatever its exit status.
              - action: Count
                onPodConditions:
                  - type: DisruptionTarget
                    status: "True"
              - action: FailJob
                onExitCodes:
                  containerName: trainer
                  operator: In
                  values: [1, 2]
          template:
            spec:
              restartPolicy: Never
              serviceAccountName: $account
              # Time to save a checkpoint after SIGTERM.
              terminationGracePeriodSeconds: 300
              nodeSelector: $nodes
              containers:
                - name: trainer
                  image: $image
                  command: $command
                  env:
                    - name: JAXRL_COORDINATOR
                      value: auto
                    - name: JAXRL_EPHEMERAL_DIRECTORY
                      value: /app
                    - name: HF_HOME
                      value: /cache/huggingface
                    - name: XDG_CACHE_HOME
                      value: /cache
                  envFrom:
                    - secretRef:
                        name: $secret
                        optional: true
                  ports:
                    - {containerPort: 8471, protocol: TCP} # Within a slice.
                    - {containerPort: 8080, protocol: TCP} # Between slices.
                  resources:
                    # Autopilot evicts a pod that exceeds its request, which defaults to 1 GiB.
                    requests:
                      ephemeral-storage: 10Gi
                    limits:
                      google.com/tpu: $chips
                  volumeMounts:
                    - {name: cache, mountPath: /cache}
              volumes:
                # Downloads and compiled programs, which exceed Autopilot's 10 GiB on the boot
                # disk. The volume is deleted with its pod.
                - name: cache
                  ephemeral:
                    volumeClaimTemplate:
                      spec:
                        accessModes: [ReadWriteOnce]
                        storageClassName: $storage_class
                        resources:
                          requests:
                            storage: $storage
