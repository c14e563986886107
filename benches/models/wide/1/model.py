"""Gives back each of as many inputs as its config's `count` says, looking each up by name."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: pb_utils.ModelConfig) -> pb_utils.ModelConfig:
        settings = config.as_dict()
        for number in range(int(settings["parameters"]["count"]["string_value"])):
            for side, letter in (("input", "x"), ("output", "y")):
                port = {"name": f"{letter}{number}", "data_type": "TYPE_FP32", "dims": [1]}
                settings[side].append(port)
        return config

    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        def echo(request: pb_utils.InferenceRequest, name: str) -> pb_utils.Tensor:
            given = pb_utils.get_input_tensor_by_name(request, f"x{name[1:]}")
            return pb_utils.Tensor(name, given.as_numpy())

        return [
            pb_utils.InferenceResponse([echo(it, name) for name in it.requested_output_names()])
            for it in requests
        ]
