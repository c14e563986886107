"""The `tensorferry` command."""

import argparse
import signal
import sys

from tensorferry import Error, __version__


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="tensorferry", description="Hands tensors between processes with no copy."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("demo", help="pass frames between processes, and kill the sender")
    show.add_argument("--serve", action="store_true", help="serve two small models instead")
    commands.add_parser("serve", help="serve a Triton model repository", add_help=False)
    models = commands.add_parser("check-models", help="say which models would load, and why not")
    models.add_argument("repository", help="a folder of models; the flags of serve may follow")
    doctor = commands.add_parser("doctor", help="check this machine, and say what to mend")
    doctor.add_argument("--json", action="store_true", help="print JSON")
    devices = commands.add_parser("devices", help="list backends, their abilities and devices")
    devices.add_argument("--json", action="store_true", help="print JSON")
    check = commands.add_parser("check-plugin", help="run the conformance suite on a backend")
    check.add_argument("target", metavar="NAME_OR_PATH", help="a backend, or a plug-in's file")
    watch = commands.add_parser("top", help="watch a server's models, or a named arena's memory")
    what = "a server's metrics port (default: localhost:8002), or a name given to Arena.open"
    watch.add_argument(
        "name", nargs="?", default="localhost:8002", metavar="HOST:PORT|NAME", help=what
    )
    watch.add_argument("--json", action="store_true", help="print JSON, once")
    arguments, for_the_server = parser.parse_known_args()
    try:
        if arguments.command == "serve" or getattr(arguments, "serve", False):
            from tensorferry._cli import serve

            run = serve.serve if arguments.command == "serve" else serve.demo
            return run(for_the_server)
        if arguments.command == "check-models":
            from tensorferry._cli.check_models import check_models

            return check_models(arguments.repository, for_the_server)
        parser.parse_args()
        if arguments.command == "doctor":
            from tensorferry._cli.doctor import examine

            return examine(arguments.json)
        if arguments.command == "devices":
            from tensorferry._cli.devices import list_devices

            return list_devices(arguments.json)
        if arguments.command == "check-plugin":
            from tensorferry._cli.check import check_plugin

            return check_plugin(arguments.target)
        if arguments.command == "top":
            from tensorferry._cli.top import top

            return top(arguments.name, arguments.json)
        from tensorferry._cli.demo import demo

        return demo()
    except Error as error:
        print(f"tensorferry: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
