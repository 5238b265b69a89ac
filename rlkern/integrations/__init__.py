"""rlkern inside other trainers: TRL, verl and code written for Liger's losses."""
