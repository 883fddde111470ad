# Pages apart from tickets, one notification a job, one alert a cause. Used as it is, it makes a
# ticket of every alert that is not ours. If you have others, copy the `origin="gpumem"` route, the
# inhibit rules, the receivers and the template into your own configuration.
templates:
  - gpumem.tmpl

route:
  receiver: gpumem-ticket
  routes:
    - matchers: ['origin="gpumem"']
      receiver: gpumem-ticket
      # No node, GPU or PID, so that all the ranks of a job make one notification.
      group_by: [alertname, cluster, user, namespace, workload, job_id]
      group_wait: 3m
      group_interval: 30m
      repeat_interval: 24h
      routes:
        # A GPU that falls off the bus raises both, three minutes apart. The wait makes one page.
        - matchers: ['alertname=~"GPULost|GPUXidHardwareFault"']
          receiver: gpumem-page
          group_by: [cluster, instance]
          group_wait: 4m
          group_interval: 15m
          repeat_interval: 4h
          # Your teams' routes go in this list. Every route below has it too, so a team's alerts keep
          # their grouping and timing. For one team's tickets, with a receiver of that name:
          #   {matchers: ['namespace="vision"', 'severity="warning"'], receiver: vision}
          routes: &teams []
        # Outside workloads and jobs, only the pod or the node tells two leaks under one uid apart.
        - matchers: ['severity="critical"', 'workload=""', 'job_id=""']
          receiver: gpumem-page
          group_by: [alertname, cluster, user, namespace, pod, instance]
          group_wait: 1m
          group_interval: 15m
          repeat_interval: 4h
          routes: *teams
        - matchers: ['severity="critical"']
          receiver: gpumem-page
          group_wait: 1m
          group_interval: 15m
          repeat_interval: 4h
          routes: *teams
        - matchers: ['alertname=~"GPUXid.*"']
          group_by: [alertname, cluster, instance]
          routes: *teams
        # One ticket a job, whoever its pods run as. Without a workload, a pod is a job of its own, and so
        # are a user's other processes on a node.
        - matchers: ['alertname=~"GPUAllocatedUnused|GPUJobStalled"', 'workload=""', 'job_id=""']
          group_by: [alertname, cluster, user, namespace, pod, instance]
          routes: *teams
        - matchers: ['alertname=~"GPUAllocatedUnused|GPUJobStalled"']
          group_by: [alertname, cluster, namespace, workload, job_id]
          routes: *teams
        - matchers: ['severity="warning"']
          routes: *teams

inhibit_rules:
  - source_matchers: ['alertname="GPUMemoryLeak"']
    target_matchers: ['alertname="GPUMemoryLeakSlow"']
    equal: [cluster, instance, gpu_uuid, pid]
  - source_matchers: ['alertname="HostMemoryLeak"']
    target_matchers: ['alertname="HostMemoryLeakSlow"']
    equal: [cluster, instance, pid]
  - source_matchers: ['alertname=~"GPUMemoryLeak|GPUMemoryLeakWorkers"']
    target_matchers: ['alertname="GPUMemoryLeakWorkersSlow"']
    equal: [cluster, instance, gpu_uuid, user, pod, job_id]
  - source_matchers: ['alertname="GPUMemoryLeak"']
    target_matchers: ['alertname="GPUMemoryLeakWorkers"']
    equal: [cluster, instance, gpu_uuid, user, pod, job_id]
  # The GPU is full because of these.
  - source_matchers: ['alertname=~"GPUMemoryLeak.*|GPUOrphanedProcess|GPUStoppedHolder|GPUIdleHolder"']
    target_matchers: ['alertname="GPUMemoryHeadroomLow"']
    equal: [cluster, instance, gpu_uuid]
  - source_matchers: ['alertname="GPUOrphanedProcess"']
    target_matchers: ['alertname=~"GPUStoppedHolder|GPUIdleHolder|GPUOutsideAllocation"']
    equal: [cluster, instance, pid]
  - source_matchers: ['alertname="GPUIdleHolder"']
    target_matchers: ['alertname="GPUIdleJob"']
    equal: [cluster, instance, user, pod, job_id]
  # A job that holds memory in vain has a ticket already.
  - source_matchers: ['alertname=~"GPUIdleHolder|GPUIdleJob|GPUStoppedHolder|GPUJobStalled"']
    target_matchers: ['alertname="GPUAllocatedUnused"']
    equal: [cluster, namespace, pod, job_id]
  # The rules spare a rank that waits, but one shard can't see that the job spins in another.
  - source_matchers: ['alertname="GPUJobStalled"', 'job_id!=""']
    target_matchers: ['alertname=~"GPUIdleHolder|GPUIdleJob"']
    equal: [cluster, job_id]
  - source_matchers: ['alertname="GPUJobStalled"', 'workload!=""']
    target_matchers: ['alertname=~"GPUIdleHolder|GPUIdleJob"']
    equal: [cluster, namespace, workload]
  # By index, because a lost GPU may have no UUID.
  - source_matchers: ['alertname="GPULost"']
    target_matchers: ['alertname=~"GPUXid.*"']
    equal: [cluster, instance, gpu]
  - source_matchers: ['alertname="GPUXidHardwareFault"']
    target_matchers: ['alertname=~"GPUXidApplicationFault|GPUXidOther"']
    equal: [cluster, instance, gpu]
  - source_matchers: ['alertname=~"GPULost|GPUXidHardwareFault|GPUMemExporterDown"']
    target_matchers: ['alertname="GPUDriverUnreachable"']
    equal: [cluster, instance]
  - source_matchers: ['alertname="GPUMemExporterBlind"']
    target_matchers: ['alertname=~"GPUOrphanedProcess|GPUMemoryUnattributed"']
    equal: [cluster, instance]

# These send nothing yet. receivers.example.yaml has ones for PagerDuty, Slack and email.
receivers:
  - name: gpumem-page
  - name: gpumem-ticket
