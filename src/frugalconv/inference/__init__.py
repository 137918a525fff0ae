"""Operations on a stored run: evaluate, predict, export and profile."""
