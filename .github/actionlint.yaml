self-hosted-runner:
  labels: [gfx942, gfx950]
