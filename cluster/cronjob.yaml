# Runs rayjob.yaml each 1 February, and fails if that has not succeeded within two days.
#   kubectl create configmap cubemap-rayjob --from-file=cluster/rayjob.yaml
#   kubectl apply -f cluster/cronjob.yaml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: cubemap-yearly
spec:
  schedule: "0 3 1 2 *"  # Leave some weeks after the season for its last scenes to be published.
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 1
      template:
        spec:
          serviceAccountName: cubemap-yearly
          restartPolicy: Never
          initContainers:
            - name: start
              image: &kubectl registry.k8s.io/kubectl:v1.33.0
              command: [kubectl, replace, --force, --filename=/job/rayjob.yaml]
              volumeMounts: [{name: job, mountPath: /job}]
          containers:
            - name: wait
              image: *kubectl
              command:
                - kubectl
                - wait
                - rayjob/cubemap
                - --for=jsonpath={.status.jobStatus}=SUCCEEDED
                - --timeout=48h
          volumes:
            - {name: job, configMap: {name: cubemap-rayjob}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cubemap-yearly
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cubemap-yearly
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create, delete, get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cubemap-yearly
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: cubemap-yearly}
subjects:
  - {kind: ServiceAccount, name: cubemap-yearly}
