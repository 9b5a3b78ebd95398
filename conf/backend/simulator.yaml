name: simulator
