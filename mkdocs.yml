# For Zensical. `make docs` copies the pages with their folders, so their links work as plain files too.
site_name: et-passkit
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
theme:
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [tables, pymdownx.superfences]
nav:
  - Start: README.md
  - Troubleshooting: docs/troubleshooting.md
  - Measurements: docs/benchmarks.md
  - Tutorials:
      - A classifier to firmware: docs/tutorial.md
      - A chat model for a phone: docs/chat.md
      - A first plugin: docs/first-plugin.md
  - Deploy a model:
      - docs/using.md
      - docs/data.md
      - docs/accuracy.md
      - docs/quantization.md
      - docs/int8.md
      - docs/tuning.md
      - docs/firmware.md
      - docs/decoders.md
      - docs/own-flow.md
  - Ship a plugin:
      - docs/plugins.md
      - docs/calibrated-passes.md
      - docs/backend.md
      - docs/parts.md
      - docs/layout.md
      - docs/internals.md
  - Concepts:
      - Targets, passes and plans: docs/concepts.md
      - Verification: docs/verification.md
      - Layers that a chip lacks: docs/layers.md
      - Glossary: docs/glossary.md
  - Backends:
      - XNNPACK: docs/xnnpack.md
      - Ethos-U: docs/ethos-u.md
      - Cortex-M: docs/cortex-m.md
      - VGF: docs/vgf.md
      - Qualcomm: docs/qualcomm.md
      - OpenVINO: plugins/openvino/README.md
      - Samsung: plugins/samsung/README.md
  - Reference:
      - Commands: docs/commands.md
      - Python API: docs/api.md
      - docs/engine.md
      - docs/passes.md
      - docs/reference.md
      - docs/compatibility.md
      - CHANGELOG.md
  - The project:
      - docs/architecture.md
      - docs/wrapped.md
      - CONTRIBUTING.md
      - Arm's plugin: plugins/arm/README.md
      - Qualcomm's plugin: plugins/qualcomm/README.md
      - Example of a backend: examples/backend/README.md
      - Examples of parts: examples/extensions/README.md
