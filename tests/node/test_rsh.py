from tests.node.pods import container, mount, mpi_job, variables
from tests.shed import eventually, is_alive


def test_a_command_runs_inside_the_named_pod_and_dies_with_it(anyones_api):
    launcher = container("""
        last=$(tail -n 1 /etc/mpi/hostfile | cut -d ' ' -f 1)
        echo sent | trainshed-rsh -o ConnectionAttempts=10 $last 'cat >/lab/note'
        trainshed-rsh rsh-worker-1 cat /lab/note
        trainshed-rsh rsh-worker-0 'echo $WHO in $PWD sees $(ls /lab) and GPU ${CUDA_VISIBLE_DEVICES:+one} >&2'
        trainshed-rsh rsh-worker-0 exit 9 || echo code $?
        trainshed-rsh another-worker-0 true || echo code $?
        trainshed-rsh rsh-worker-0 'setsid sleep 600 >/dev/null 2>&1 & echo $!'
    """)
    worker = {
        "name": "worker",
        "env": variables(WHO="worker"),
        "workingDir": "/lab",
        "volumeMounts": [mount("own", "/lab")],
        "resources": {"limits": {"nvidia.com/gpu": 1}},
    }

    *lines, pid = anyones_api.run(mpi_job("rsh", launcher, worker, 2, volumes=[{"name": "own", "emptyDir": {}}]))

    assert lines == [
        "sent",
        "worker in /lab sees and GPU one",
        "code 9",
        "trainshed-rsh: another-worker-0 is not a pod of job rsh; /etc/mpi/hostfile lists them",
        "code 255",
    ]
    assert not is_alive(pid)
    eventually(lambda: not list(anyones_api.shed.home.glob("hosts/*")))
