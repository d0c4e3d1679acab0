import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.node.pods import container, job, variables
from tests.node.wheels import package_index

PACKAGES = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": "."}))


def test_pip_installs_for_the_pod_alone_over_a_python_that_is_no_virtual_environment(api, tmp_path):
    base, home = Path(os.path.realpath(sys.executable)), tmp_path / "home"
    (users := home / ".local" / PACKAGES).mkdir(parents=True)
    (users / "mine.py").write_text("print('mine')")
    env = variables(PATH=f"{base.parent}:{os.defpath}", HOME=home, PIP_INDEX_URL=package_index(tmp_path))
    script = """
        install() { python -m pip install -q --user labtool || python -m pip install -q labtool; }
        install 2>/dev/null & other=$!
        install 2>/dev/null; wait $other
        labtool; python3 -c 'import labtool, mine'
    """

    assert api.run(job("base", container(script, env=env))) == ["42", "mine"]

    assert not list((home / ".local").rglob("labtool*"))
    assert subprocess.run([base, "-c", "import labtool"], capture_output=True).returncode == 1


def test_a_user_with_no_packages_of_their_own_hears_nothing_of_it(api, tmp_path):
    env = variables(PATH=f"{Path(os.path.realpath(sys.executable)).parent}:{os.defpath}", HOME=tmp_path)

    assert api.run(job("quiet", container("python3 -c 'print(1)' 2>&1", env=env))) == ["1"]


def test_pip_works_over_an_environment_without_pip_and_cannot_remove_what_is_in_it(api, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "my env"], check=True)
    index = package_index(tmp_path)
    subprocess.run([sys.executable, "-m", "pip", "--python", venv, "install", "-qi", index, "labtool"], check=True)
    (venv / PACKAGES / "labtool.py").write_text("import sys\ndef main(): print('scratch' in sys.executable)")
    script = "labtool; pip install -q --force-reinstall labtool 2>/dev/null; labtool"
    env = variables(PATH=f"{venv}/bin:{os.defpath}", PIP_INDEX_URL=index)

    assert api.run(job("venv", container(script, env=env))) == ["True", "42"]

    assert subprocess.check_output([venv / "bin/labtool"], text=True) == "False\n"
