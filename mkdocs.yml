# `make docs` builds the manual into target/site. The site loads nothing from other hosts.
site_name: tensorferry
site_dir: target/site
strict: true
use_directory_urls: false
exclude_docs: |
  site/*.py
  __pycache__/
not_in_nav: repository/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/site/hooks.py]
extra_css: [site/style.css]

theme:
  name: material
  font: false
  icon: { logo: material/ferry }
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey, accent: blue }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey, accent: blue }

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            extensions: [docs/site/docstrings.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/pass-tensors.md
      - tutorials/training-loop.md
      - tutorials/serve-a-model.md
  - How-to guides:
      - Passing tensors:
          - how-to/move-from-torch-multiprocessing.md
          - how-to/speed-up-a-library.md
          - how-to/resume-training.md
          - how-to/use-a-pool.md
          - how-to/build-a-pipeline.md
          - how-to/connect-programs.md
          - how-to/share-weights.md
          - how-to/use-rust.md
          - how-to/run-on-ray.md
          - how-to/check-a-machine.md
      - Devices:
          - how-to/send-gpu-tensors.md
          - how-to/use-streams-and-futures.md
          - how-to/add-a-device.md
      - Serving:
          - how-to/write-a-model.md
          - how-to/serve-onnx-pytorch-tensorflow.md
          - how-to/batch-requests.md
          - how-to/chain-models.md
          - how-to/call-a-model.md
          - how-to/serve-openai-clients.md
          - how-to/update-models.md
          - how-to/monitor-the-server.md
          - how-to/secure-the-server.md
          - how-to/deploy-the-server.md
  - Reference:
      - reference/queues.md
      - reference/channels.md
      - reference/store.md
      - reference/pools.md
      - reference/loader.md
      - reference/devices.md
      - reference/cuda.md
      - Vulkan: repository/plugins/vulkan/README.md
      - reference/hosts.md
      - reference/server.md
      - reference/model-backends.md
      - reference/triton.md
  - Python API:
      - api/tensorferry.md
      - api/torch.md
      - api/ray.md
      - api/model.md
  - Design: design.md
  - Performance: performance.md
  - Contributing: repository/CONTRIBUTING.md
