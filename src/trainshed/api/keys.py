"""Labels, annotations and names that more than one package reads."""

GPU = "nvidia.com/gpu"
HOSTNAME = "kubernetes.io/hostname"
SHARED = "trainshed"
"""The root Cohort and the flavor of the queues that `trainshed queue` makes."""
BUILT_IN_PRIORITIES = {"low": -1000, "normal": 0, "high": 1000}
"""The built-in WorkloadPriorityClasses."""

SYSTEM_NAMESPACE = "trainshed-system"
INFO = "trainshed-info"
"""On Kubernetes, the ConfigMap in which the operator tells the commands how it is set up."""

# Labels that users put on jobs.
JOBSET_NAME = "jobset.sigs.k8s.io/jobset-name"
FRAMEWORK = "trainer.kubeflow.org/framework"
QUEUE_NAME = "kueue.x-k8s.io/queue-name"
PRIORITY_CLASS = "kueue.x-k8s.io/priority-class"
POOL = "trainshed.dev/pool"
"""Also on a pool's nodes, unless it has a selector of its own, and on the objects that are made for it."""
GROUP = "trainshed.dev/group"
"""Jobs of one namespace and group, such as a sweep's trials, have one share of a pool between them."""
MAX_EXEC_TIME = "kueue.x-k8s.io/max-exec-time-seconds"

# Annotations that users put on jobs.
GRACE = "trainshed.dev/grace"
"""A duration: how long the pods get to stop. It wins over their `terminationGracePeriodSeconds`."""
RETRIES = "trainshed.dev/retries"
"""How many times the gang restarts after a failure. It wins over the manifest's restart limits."""
CANCEL = "trainshed.dev/cancel"
WEIGHT = "trainshed.dev/weight"
"""In a fair-share pool, a number: twice the weight earns the job's group twice the GPUs."""
MAX_SLOTS = "trainshed.dev/max-slots"
"""In a fair-share pool, the most GPUs that the job's group may hold."""

# Annotations that administrators put on ClusterQueues. The first two are durations, the others counts.
MIN_RUN_TIME = "trainshed.dev/min-run-time"
PREEMPTION_DELAY = "trainshed.dev/preemption-delay"
MAX_RUNNING_JOBS = "trainshed.dev/max-running-jobs"
MAX_JOBS_PER_USER = "trainshed.dev/max-jobs-per-user"
MAX_GPUS_PER_USER = "trainshed.dev/max-gpus-per-user"

# Who may use a ClusterQueue, a ResourcePool or a priority class on a shared machine: names, separated by commas.
USERS = "trainshed.dev/users"
GROUPS = "trainshed.dev/groups"
PRIORITIES = "trainshed.dev/priorities"
"""On a ClusterQueue: WorkloadPriorityClasses that all of its users may use in it."""

# The server stamps this on every object, and it never changes.
OWNER = "trainshed.dev/owner"

# Labels on a job's Workload and pods.
JOB_NAME = "trainshed.dev/job-name"
JOB_UID = "trainshed.dev/job-uid"
"""A Workload with this label is one of our jobs', and gets nodes as well as quota."""
ROLE = "trainshed.dev/role"
ATTEMPT = "trainshed.dev/attempt"
RANK = "trainshed.dev/rank"

# Annotations on a job's Workload.
RUNTIME = "trainshed.dev/runtime"
"""JSON: the runtime as it was at submission."""
TASK_DEFAULTS = "trainshed.dev/task-defaults"
"""JSON: those of its pool, as they were at submission."""
WISHES = "trainshed.dev/wishes"
"""The job's queue, pool and the like when it was last put in line, to tell when its owner has changed one."""
RECORD = "trainshed.dev/record"
"""JSON: the job's state and attempts. See `trainshed.api.record`."""
PLACEMENT = "trainshed.dev/placement"
"""JSON: the node and GPUs of each pod. See `trainshed.api.placement`."""

HANDOFF = "trainshed.dev/handoff"
"""JSON, on its pods too: which other scheduler picks the nodes. See `trainshed.jobs.handoff`."""
AVOID = "trainshed.dev/avoid"
"""Nodes on which the gang has lately failed to start, separated by commas."""

# Annotations on pods.
SLOT = "trainshed.dev/slot"
"""Which of its role's places the pod takes, from 0."""
NOTICE = "trainshed.dev/notice"
"""The time by which the pod must have stopped. Jobs read it through `trainshed.training`."""
STOP = "trainshed.dev/stop"
"""The pod is being stopped, and gets this many seconds between SIGTERM and SIGKILL."""

DEVICES = "trainshed.dev/devices"
"""GPU ids, separated by commas. On a Node: those that it has. On a pod: those that are the pod's."""
UNAVAILABLE_DEVICES = "trainshed.dev/unavailable-devices"
"""On a Node, JSON: for each GPU that may not be handed out, why not."""
OUT_OF_USE = "trainshed.dev/out-of-use"
"""On a Node, JSON: for each GPU id, or `*` for the whole node, `draining` or `disabled`."""

MACHINE = "trainshed.dev/machine"
"""A label on the Node of a machine that a pool launched: the machine's name."""
CLOSED = "trainshed.dev/closed"
"""A taint on such a Node: its machine is about to go, so it takes no new work."""

FENCES = "trainshed.dev/fences"
"""On the embedded Node, JSON: the processes that survived SIGKILL, and the GPUs that wait for them to go."""
ENFORCED = "trainshed.dev/enforced"
"""On the embedded Node: the resources to which it holds a job, separated by commas."""

TERMINAL = "TRAINSHED_TERMINAL"
"""A variable that marks the container which waits for the terminal of `trainshed run -it`."""
RSH = "TRAINSHED_RSH"
"""A variable that marks the container in which the embedded node runs what `trainshed-rsh` sends to the pod."""

RETAIN = "trainshed.dev/retain"
"""On a job's companion: it outlives the job, so it gets no owner reference."""
NUM_PROC_PER_NODE = "trainshed.dev/num-proc-per-node"
"""On a stored TrainJob: a `numProcPerNode` of `auto`, `cpu` or `gpu`, which the Kubeflow SDK could not read."""
MPI_VERSION = "trainshed.dev/mpi-version"
"""On a stored MPIJob: the version in which it was submitted, if not the stored one."""

DASHBOARD_KEY = "trainshed-dashboard"
"""On Kubernetes, the Secret with which sign-in links are signed."""
