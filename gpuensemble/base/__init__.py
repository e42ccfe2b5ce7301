"""What all estimators share: parameter checks, the frame of fit and predict, and scores."""
