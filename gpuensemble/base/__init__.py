"""What all estimators share: parameter checks, input validation, progress and scores."""
