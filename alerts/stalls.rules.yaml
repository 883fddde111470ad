# Which jobs spin and make no progress? Each node says which of its ranks spin, wait or work. These
# rules put a job's nodes together by its name, `_job`. docs/alerts.md explains the signs.
groups:
  # These read each other's results, so keep them in one group, in this order.
  - name: gpumem-stalls
    interval: 1m
    rules:
      # 1. The ranks of each job in which one may spin.

      - record: rank:gpumem_memory_bytes:suspect
        labels: {_role: spinning}
        expr: |
          0 * (
            gpumem_rank_spinning_power_ratio
            < on (cluster, instance, user, namespace, pod, job_id) group_left () owner:gpumem_setting:value{name="stall_power_ratio"}
            or gpumem_rank_spinning_power_ratio < scalar(max(fleet:gpumem_setting:effective{name="stall_power_ratio"}))
            unless on (cluster, instance, user, namespace, pod, job_id) owner:gpumem_setting:value{name="stall_power_ratio"}
          )
          + ignoring (_power_fell, _long) group_left () gpumem_rank_spinning_bytes
      # `_alone` marks a rank with no sign of life, on a GPU where nothing of its job spins.
      - record: rank:gpumem_memory_bytes:suspect
        labels: {_role: waiting}
        expr: gpumem_rank_waiting_bytes and on (cluster, _job) gpumem_rank_spinning_power_ratio
      # A rank that draws more power than the threshold works too.
      - record: job:gpumem_working:suspect
        expr: |
          group by (cluster, _job, pod, job_id) (
            gpumem_job_working_processes and on (cluster, _job) gpumem_rank_spinning_power_ratio
            or gpumem_rank_spinning_power_ratio
            >= on (cluster, instance, user, namespace, pod, job_id) group_left () owner:gpumem_setting:value{name="stall_power_ratio"}
            or gpumem_rank_spinning_power_ratio >= scalar(max(fleet:gpumem_setting:effective{name="stall_power_ratio"}))
            unless on (cluster, instance, user, namespace, pod, job_id) owner:gpumem_setting:value{name="stall_power_ratio"}
          )

      # 2. The ranks of a stalled job. The value is the strongest sign that holds.

      # No rank of the job works, and: 3, its power fell; 2, a rank about as large as those that spin
      # waits alone; 1, several GPUs have spun for an hour.
      - record: process:gpumem_stalled:seen
        expr: |
          (
            3 * group by (cluster, _job) (rank:gpumem_memory_bytes:suspect{_power_fell="true"})
            or 2 * group by (cluster, _job) (
              rank:gpumem_memory_bytes:suspect{_alone="true"}
              / on (cluster, _job) group_left () avg by (cluster, _job) (rank:gpumem_memory_bytes:suspect{_role="spinning"})
              > 0.75 < 1.25
            )
            or sgn(count by (cluster, _job) (group by (cluster, _job, gpu_uuid) (rank:gpumem_memory_bytes:suspect{_long="true"})) > 1)
          )
          * on (cluster, _job) group_right () group without (_power_fell, _long) (rank:gpumem_memory_bytes:suspect)
          unless on (cluster, _job) job:gpumem_working:suspect
      # Some of it works, but that may have nothing to do with these: a workload's other pods, or a
      # user's other processes. Sign 1 then holds for a long spin, of several GPUs or after the power fell.
      - record: process:gpumem_stalled:seen
        labels: {_partly: "true"}
        expr: |
          group without (_power_fell, _long) (
            rank:gpumem_memory_bytes:suspect{_long="true"}
            or rank:gpumem_memory_bytes:suspect{_role="waiting", pod!=""}
            and on (cluster, _job, pod) rank:gpumem_memory_bytes:suspect{_long="true"}
          )
          and on (cluster, _job) job:gpumem_working:suspect
          unless on (cluster, _job, pod, job_id) (job:gpumem_working:suspect{pod!=""} or job:gpumem_working:suspect{job_id!=""})
          and on (cluster, _job) (
            rank:gpumem_memory_bytes:suspect{_power_fell="true"}
            or count by (cluster, _job) (group by (cluster, _job, gpu_uuid) (rank:gpumem_memory_bytes:suspect{_long="true"})) > 1
          )
