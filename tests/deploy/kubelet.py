"""Stands in for the kubelets and the cluster's DNS: runs the pods that a real control plane made, with Docker.

    kubelet.py PREFIX IMAGE FOLDER < objects.json

The input lists the scheduled pods, the secrets and the services. Each node is a container named PREFIX-NODE on the
network PREFIX, and has its files in FOLDER/NODE. Every container runs IMAGE. Daemons start first, and must pass their
probes; then the Job's pods run, and must succeed.
"""

import base64
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

PREFIX, IMAGE, FOLDER = sys.argv[1], sys.argv[2], Path(sys.argv[3])
OBJECTS = json.load(sys.stdin)["items"]


def docker(*arguments):
    return subprocess.run(["docker", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def beside(pod, kind):
    namespace = pod["metadata"]["namespace"]
    return [found for found in OBJECTS if found["kind"] == kind and found["metadata"]["namespace"] == namespace]


def sandbox(pod):
    """The container whose network the pod uses. Headless services that select the pod become its names."""
    if pod["spec"].get("hostNetwork"):
        assert pod["spec"]["dnsPolicy"] == "ClusterFirstWithHostNet", "it could not look up a service"
        return f"{PREFIX}-{pod['spec']['nodeName']}"
    aliases = [
        "--network-alias={name}.{namespace}.svc".format_map(service["metadata"])
        for service in beside(pod, "Service")
        if service["spec"]["clusterIP"] == "None"
        and service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    ]
    name = f"{PREFIX}-{pod['metadata']['name']}"
    docker("run", "-d", "--name", name, "--network", PREFIX, *aliases, "--entrypoint", "sleep", IMAGE, "infinity")
    return name


def volume_folder(pod, volume):
    if "hostPath" in volume:
        folder = FOLDER / pod["spec"]["nodeName"] / volume["hostPath"]["path"].lstrip("/")
        if volume["hostPath"]["type"] == "DirectoryOrCreate":
            folder.mkdir(0o755, parents=True, exist_ok=True)
        assert folder.is_dir(), f"{folder} does not exist"
        return folder
    folder = FOLDER / pod["metadata"]["name"] / volume["name"]
    folder.mkdir(parents=True)
    if "emptyDir" in volume:
        folder.chmod(0o777)
        return folder
    (secret,) = (
        found for found in beside(pod, "Secret") if found["metadata"]["name"] == volume["secret"]["secretName"]
    )
    group = pod["spec"]["securityContext"].get("fsGroup", 0)
    (folder / "..data").mkdir()
    for key, value in secret["data"].items():
        file = folder / "..data" / key
        file.write_bytes(base64.b64decode(value))
        os.chown(file, 0, group)
        file.chmod(volume["secret"]["defaultMode"] | (0o440 if group else 0))
        (folder / key).symlink_to(f"..data/{key}")
    return folder


def value(pod, network, variable, earlier):
    if "value" in variable:
        return re.sub(r"\$\((\w+)\)", lambda found: earlier.get(found[1], found[0]), variable["value"])
    path = variable["valueFrom"]["fieldRef"]["fieldPath"]
    if path == "status.podIP":
        return docker("inspect", "--format", "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}", network)
    table, key = re.fullmatch(r"metadata\.(labels|annotations)\['(.*)'\]", path).groups()
    return pod["metadata"][table].get(key, "")


def start_container(pod, network, folders, container):
    name = f"{PREFIX}-{pod['metadata']['name']}-{container['name']}"
    context = pod["spec"]["securityContext"] | container["securityContext"]
    flags = [f"--user={context['runAsUser']}:{context.get('runAsGroup', 0)}", f"--network=container:{network}"]
    flags += [f"--group-add={context['fsGroup']}"] if "fsGroup" in context else []
    flags += ["--read-only"] if context["readOnlyRootFilesystem"] else []
    flags += [] if context["allowPrivilegeEscalation"] else ["--security-opt=no-new-privileges"]
    flags += [f"--cap-{verb}={one}" for verb, many in context["capabilities"].items() for one in many]
    env = {}
    for variable in container.get("env", []):
        env[variable["name"]] = value(pod, network, variable, env)
    flags += [f"--env={name}={text}" for name, text in env.items()]
    for mount in container["volumeMounts"]:
        flags.append(
            f"--volume={folders[mount['name']]}:{mount['mountPath']}:{'ro' if mount.get('readOnly') else 'rw'}"
        )
    command = container.get("command", [])
    flags += [f"--entrypoint={program}" for program in command[:1]]
    docker("run", "-d", "--name", name, *flags, IMAGE, *command[1:], *container.get("args", []))
    return name


def start(pod):
    network = sandbox(pod)
    folders = {volume["name"]: volume_folder(pod, volume) for volume in pod["spec"]["volumes"]}
    for container in pod["spec"].get("initContainers", []):
        assert docker("wait", start_container(pod, network, folders, container)) == "0"
    (container,) = pod["spec"]["containers"]
    return start_container(pod, network, folders, container)


def probe(name, container):
    def passes(kind):
        command = ["docker", "exec", name, *container[kind]["exec"]["command"]]
        return subprocess.run(command, check=False, capture_output=True).returncode == 0

    deadline = time.monotonic() + 120
    while not all(map(passes, ["startupProbe", "livenessProbe", "readinessProbe"])):
        assert docker("inspect", "--format", "{{.State.Running}}", name) == "true", f"{name} has ended"
        assert time.monotonic() < deadline, f"{name} fails its probes"
        time.sleep(0.2)


def main():
    os.umask(0o022)
    pods = [found for found in OBJECTS if found["kind"] == "Pod"]
    ranks = [pod for pod in pods if pod["metadata"]["ownerReferences"][0]["kind"] == "Job"]
    for name, pod in [(start(pod), pod) for pod in pods if pod not in ranks]:
        probe(name, pod["spec"]["containers"][0])
    for name in [start(pod) for pod in ranks]:
        assert docker("wait", name) == "0", f"{name} failed"
        print(docker("logs", name))


main()
