site_name: grain_robot
use_directory_urls: false # The pages then also open from a folder. Only the search needs a server.
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false # No request goes to a font server.
  features: [navigation.sections, content.code.copy]

markdown_extensions: [pymdownx.highlight, pymdownx.superfences, toc: {permalink: true}]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start: [index.md, batches.md]
  - My format: [lerobot.md, rlds.md, open-x.md, hdf5.md, recordings.md, zarr.md, minestudio.md, many.md, cloud.md, hub.md]
  - Choose samples: [windows.md, time.md, curating.md, statistics.md, clips.md]
  - Mix: [mixing.md, co-training.md]
  - Train: [multi-host.md, openpi.md, pytorch.md]
  - Close the loop: [rollouts.md, annotating.md, export.md]
  - Serve: [serving.md]
  - Go faster: [tuning.md, convert.md, decoding-less.md, performance.md]
  - When something breaks: [checking.md, long-runs.md, limits.md]
  - Extend: [stages.md, own-format.md, recipes.md, grain.md, architecture.md, store.md]
  - Look up: [switching.md, api.md, reference.md]
